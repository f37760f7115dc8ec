#!/bin/sh
# Adds a task at once, to the named module or the default sink.
case $# in
1) exec scalebox task add --direct -- "$1" ;;
2) exec scalebox task add --direct --sink-module "$1" -- "$2" ;;
esac
echo "usage: send-message [MODULE] BODY" >&2
exit 1
