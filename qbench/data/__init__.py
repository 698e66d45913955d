"""Where models, text and task data come from, and how their content is identified."""
