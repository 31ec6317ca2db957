"""Reading configs, overriding their settings, and building one from a user's folder."""
