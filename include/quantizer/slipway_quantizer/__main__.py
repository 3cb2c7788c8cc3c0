from slipway_quantizer.cli import main

main()
