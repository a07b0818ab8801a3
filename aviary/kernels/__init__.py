"""One kernel interface, with a torch reference and native CPU code behind it."""
