"""The vocabulary of checkpoint names. Words that allow deletion are listed one by one; unknown ones never do."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# What stands beside a number says what it counts.
TIME = _words("epoch epochs ep step steps globalstep iter iters iteration iterations itr update updates ba")
RANK = _words("rank ranks mp tp pp dp shard of proc process node gpu")
VARIANT = _words(
    "fold seed split layer layers block expert head trial version v run task stage phase level class client agent "
    "member ensemble lr wd bs dim size width depth alpha beta gamma temp temperature dropout sigma lambda k r "
    "top id idx index exp experiment config job worker env part chunk bit bits sparsity ratio scale momentum"
)
METRIC = _words("loss acc accuracy val valid f auc auroc map iou miou dice bleu wer cer ppl psnr fid score mae mse")

CHECKPOINT = _words("checkpoint checkpoints ckpt ckpts chkpt chk")
# Files that are saved side by side, and are of use only together.
OPTIMIZER = _words("optimizer optimiser optim opt")
COMPANION = OPTIMIZER | _words("model scheduler")
STATE = CHECKPOINT | COMPANION | _words("weights snapshot params net network adapter lora ema")
ARCHITECTURE = _words("resnet vgg vit bert roberta gpt llama unet vae gan generator discriminator transformer lstm cnn")
CHOSEN = _words("best last latest final")
FILLER = _words("global train training trainer state states dict pytorch consolidated full at zero")

DATA = _words(
    "pred preds prediction predictions output outputs logits probs embedding embeddings emb embs embeds feature "
    "features feat feats activation activations acts hidden attn attention grad grads gradients sample samples batch "
    "batches data dataset cache cached image images img frame frames latent latents label labels tokens result "
    "results metrics stats scores log logs eval rollout rollouts trajectory trajectories episode buffer replay "
    "generations input inputs targets history losses"
)
SEVERAL_MODELS = _words("ensemble ensembles members experts teachers folds seeds clients agents population")

# Folders: for checkpoints, for whatever a run writes, and for one run or rank among several.
SAVES = _words("models saves snapshots savedmodels")
PLACES = _words("out output outputs results log logs data save saved work workdir dir dirs artifacts scratch tmp")
RUNS = _words("run runs exp exps experiment experiments train training trial version seed fold rank job")

UNFINISHED = _words("tmp temp partial incomplete")

# Used for nothing but a trainer's state.
CHECKPOINT_SUFFIXES = _words(".ckpt .keras .distcp .nemo .pdparams .pdopt")
# Usually weights, though any tensor may be saved so.
TENSOR_SUFFIXES = CHECKPOINT_SUFFIXES | _words(".pt .pth .safetensors .pth.tar .pt.tar .msgpack .eqx")
# Anything at all; the rest of the name has to say that it is a checkpoint.
GENERAL_SUFFIXES = _words(".bin .pkl .pickle .npz .h5 .hdf5 .tar .zip .joblib .dat .index .meta .data")
RESULT_SUFFIXES = _words(".csv .tsv .parquet .arrow .jsonl .png .jpg .jpeg .gif .pdf .wav .mp4 .html")

ORBAX_FILES = _words("_CHECKPOINT_METADATA _METADATA manifest.ocdbt commit_success.txt")
