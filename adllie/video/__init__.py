"""`adllie enhance` for videos. `jobs` and `pipeline` import PyAV."""
