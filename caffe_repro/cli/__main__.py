from caffe_repro.cli.app import main

main()
