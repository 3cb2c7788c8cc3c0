"""One pod for many submissions: variants of a build, and adapters over it."""
