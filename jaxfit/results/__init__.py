"""The classes that the public calls return."""
