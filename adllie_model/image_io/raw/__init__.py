"""Camera raw files. `tags` reads their metadata, `sensor` their values, and `development` converts those to sRGB."""
