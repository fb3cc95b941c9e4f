name: gpt
