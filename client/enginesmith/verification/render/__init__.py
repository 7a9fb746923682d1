"""A verify report as text, Markdown, HTML and JUnit XML."""
