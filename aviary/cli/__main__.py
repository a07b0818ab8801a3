from aviary.cli.main import app

app(prog_name="aviary")
