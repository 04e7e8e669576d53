from streamspot.cli import main

main()
