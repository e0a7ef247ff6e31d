"""The remedies that come with slowcase, a file for each family. built_in.py lists them."""
