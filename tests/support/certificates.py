"""Self-signed certificates for loopback."""

import subprocess


def make_certificate(folder, name="pair"):
    """Return the paths of a new certificate and of its key."""
    chain, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost"]
    subprocess.run([*command.split(), *names, "-out", chain, "-keyout", key], check=True, capture_output=True)
    return chain, key
