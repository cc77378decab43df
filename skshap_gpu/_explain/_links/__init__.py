"""The way through a link: probabilities, responses and losses."""
