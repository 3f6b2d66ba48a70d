"""OpenAI's Responses dialect, with no state kept between requests."""
