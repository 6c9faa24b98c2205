"""Small files in the layouts of public data sets. The rows are made up."""

from samples import write

CPLFW = "Ann_Lee_1.jpg 1\nAnn_Lee_2.jpg 1\nBo_1.jpg 10\nBo_2.jpg 10\nAnn_Lee_1.jpg 0\nBo_1.jpg 0\n"
BOB = "-1 0.13\n1 0.87\n1 nan\n-1 -2.5e-01\n1 1.125\n"
FAIRFACE = (
    "file,age,gender,race,service_test\n"
    "val/1.jpg,3-9,Male,East Asian,False\n"
    "val/2.jpg,more than 70,Female,Latino_Hispanic,True\n"
    "val/3.jpg,3-9,Female,East Asian,True\n"
)
CELEBA_PEOPLE = "000001.jpg 2880\n000002.jpg 2937\n000003.jpg 2880\n"
CELEBA_ATTRIBUTES = (
    "3\n5_o_Clock_Shadow Male Young \n"
    "000001.jpg -1  1  1\n000002.jpg  1 -1  1\n000003.jpg -1  1 -1\n"
)


def write_cfp(root, people=3):
    """Two frontal images and one profile a person; two folds of one pair of each kind."""
    lists = {"F": ["frontal/01", "frontal/02"], "P": ["profile/01"]}
    for kind, files in lists.items():
        paths = [f"{p + 1:03d}/{file}.jpg" for p in range(people) for file in files]
        text = "".join(f"{n} ../Data/Images/{path}\n" for n, path in enumerate(paths, 1))
        write(root / f"Protocol/Pair_list_{kind}.txt", text)
    pairs = {
        "FF/01": ("1,2", "1,3"),
        "FF/02": ("3,4", "4,5"),
        "FP/01": ("2,1", "1,2"),
        "FP/02": ("5,3", "6,1"),
    }
    for fold, (same, different) in pairs.items():
        write(root / f"Protocol/Split/{fold}/same.txt", f"{same}\n")
        write(root / f"Protocol/Split/{fold}/diff.txt", f"{different}\n")
    return root
