"""What `aviary.sdk` and the client commands are made of. It must stay quick to import."""
