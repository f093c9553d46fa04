"""`adllie enhance` for videos. It needs PyAV."""
