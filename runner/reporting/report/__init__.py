"""`report.html`: one file that needs no network, and no script but for its hover effects."""
