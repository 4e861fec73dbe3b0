from flodl_py.cli.main import main

main()
