"""A report as JSON, text, Markdown or HTML. The others are all made from the JSON's data."""
