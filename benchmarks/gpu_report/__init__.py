"""`make gpu-report`: all that there is to check and measure on one GPU, as one page. Start at __main__.py."""
