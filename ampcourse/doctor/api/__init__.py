"""The three ways into an examination: `diagnosis`, `watching` and a whole `script`."""
