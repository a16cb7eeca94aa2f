# Trains a job on four pods. It needs an image with `sortie`, and a volume claim that all pods can
# write to, with the job on it:
#
#   head -c 32 /dev/urandom | base64 | kubectl create secret generic train --from-file=token=/dev/stdin
#   kubectl apply -f examples/kubernetes/train.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None # gives each pod a name: train-0.train
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4 # these two and WORLD_SIZE must be equal
  parallelism: 4
  backoffLimit: 24 # one failure restarts all four ranks, and each counts
  template:
    spec:
      subdomain: train
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 120 # after SIGTERM; must cover a step and a save
      containers:
        - name: carrier
          image: sortie
          command: [sortie, carrier, /data/job.pbtxt, --out=/data/out, --resume]
          args: [--pp=2, --checkpoint-every=500, --rendezvous-timeout=900]
          env:
            - name: WORLD_SIZE
              value: "4"
            - name: MASTER_ADDR
              value: train-0.train
            - name: SORTIE_TOKEN
              valueFrom:
                secretKeyRef:
                  name: train
                  key: token
          volumeMounts:
            - name: data
              mountPath: /data
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: train
---
# NCCL's channels ask for no secret, so only the job's own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: train
spec:
  podSelector:
    matchLabels:
      job-name: train
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              job-name: train
