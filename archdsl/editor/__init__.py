"""The language server. `answers` knows the language, and `server` the protocol."""
