from treeshot.cli import main

main()
