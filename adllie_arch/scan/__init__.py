"""The selective scan of the Mamba networks (Gu and Dao, arXiv 2312.00752), over the pixels of a map."""
