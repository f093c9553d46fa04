"""The local web page of `adllie ui`. Only `page` and `server` import Gradio."""
