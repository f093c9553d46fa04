"""Data, training, inference and evaluation, and their BasicSR plug-in.

Importing this package registers its classes in BasicSR, whichever of the two is imported first. Every Python process
imports it at start-up, through adllie.pth, so this module must import only the hook.
"""

from adllie_model.host.hook import install_import_hook

install_import_hook()
