"""The local web page of `adllie ui`. `static/` is the page, and only `server` imports the `ui` extra."""
