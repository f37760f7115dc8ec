# Counts the words of text files with resident Python workers. `python3 top_words.py FILE…` drives it.
name: words
modules:
  count:
    run: [./count.py]
    parameters:
      resident: yes
      task_batch_size: 16
      task_max_seconds: 60
