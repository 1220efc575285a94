"""One script for each library. Each has `load(job)`, which gives a function that starts an epoch.

serve.py runs them from their paths, under an interpreter that may lack Shardwright. So only
ours.py and ours_to_tf.py import it, and none imports from outside this folder.
"""
