from slipway_gateway.cli import main

main()
