"""One module for each model family. Each defines `FAMILY`, and imports torch only to build."""
