app_name: advjax
header: ""
footer: ""
template: |
  advjax finds how robust an image classifier is, tests a detector, and writes a report.

    advjax                                    train a small CNN on real digits and study it
    advjax task=evaluate verdict.eps=0.1      only the robustness verdict
    advjax attack=pgd attack.eps=8/255        choose from a group, and set an option
    advjax -m attack.eps=0.1,0.2,0.3          sweep
    advjax defense=ibp_training defense.eps=0.1 certificate=ibp
    advjax attack=deepfool --help             show every option, with those of the choices
    advjax task=transfer attack=mifgsm        see how examples transfer between models
    advjax task=leaderboard                   every detector against every attack
    advjax -cd experiments -cn story          in a clone: what falls and what holds, on one page
    advjax data=npz data.path=FILE model=saved model.path=FILE
    advjax task=evaluate data=folder data.path=FOLDER model=pretrained model.name=timm/resnet18.a1_in1k

  Groups (group=choice). `compare` is a second attack on the same images.

  $APP_CONFIG_GROUPS
  Options (name=value). With attack.eps null, the radius comes from `radii`.

  $CONFIG
