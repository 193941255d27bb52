"""From prompts or raw feedback to a reward model: generation, pair selection and unpaired labels."""
