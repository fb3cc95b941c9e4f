"""From a user's files to token ids in Megatron's indexed format."""
