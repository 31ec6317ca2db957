import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dm3d_plugin.data.files import checks, read_cloud
from dm3d_plugin.errors import InputError

POINTS = [[665187.522077, 5648349.895035, -0.5], [1.25, 2.5, 3.75], [-4.5, 5.25, 6.5]]


def table(pattern):
    return "".join(pattern.format(x=x, y=y, z=z, i=i) + "\n" for i, (x, y, z) in enumerate(POINTS))


PLAIN, COMMAS = table("{x} {y} {z}"), table("{x},{y},{z}")


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.rstrip(),
        PLAIN.replace(".", ","),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("-", "\N{MINUS SIGN}"),
        "\ufeff\r\n" + COMMAS.replace("\n", "\r\n\r\n"),
        ("x\ty\tz\n" + table("{x}\t{y}\t{z}")).encode("utf-16"),
        ("Höhenmodell\n" + PLAIN).encode("cp1252"),
        "Scan 2024 01 02\n\nX (m) Y (m) Z (m)\n" + table("  {x}\t {y}   {z} "),
        "Survey,,\n,,\nx,y,z\nm,m,m\n" + COMMAS,
        "sep=;\nX;Y;Z\n" + table("{x};{y};{z};").replace(".", ","),
        "//X,Y,Z\n3\n" + COMMAS,
        "# x, y, z\n" + PLAIN + "# the end\n",
        "3\n" + PLAIN,
        "1\n" + PLAIN.replace("\n", "\n2\n", 1),
        "x,y,z\n" + COMMAS.replace("\n", "\nx,y,z\n", 1),
        table("{x}, {y}, {z},"),
        table('"{x}","{y}","{z}"'),
        table('"{x}";"{y}";"{z}"').replace(".", ",").replace(";", ","),
        table("{x} {y} {z} 0.5 wall"),
        table('P{i},{x},{y},{z},"kerb, top"'),
        "id,z,y,x\n" + table("{i},{z},{y},{x}"),
        ",x,y,z\n" + table("{i},{x},{y},{z}"),
        ",0,1,2\n" + table("{i},{x},{y},{z}"),
        '"x" "y" "z"\n' + table('"{i}" {x} {y} {z}'),
        "Point,Northing,Easting,Elevation\n" + table("{i},{y},{x},{z}"),
        "Nr;Rechts;Hoch;Höhe\n" + table("{i};{x};{y};{z}"),
        '"Result","Points:0","Points:1","Points:2"\n' + table("9,{x},{y},{z}"),
    ],
)
def test_tables_as_people_save_them(save, content):
    assert read_cloud(save("a.txt", content)).coord.tolist() == POINTS


@pytest.mark.parametrize(
    "content, cause",
    [
        (table("{i} {x} {y} {z}"), "line 1: the first column may be x or a point number"),
        ("0,1,2\n" + COMMAS, "line 1: this may be a point or a header"),
        ("1,234\t2,345\t3,456\n", "line 1: the comma in 1,234 may mark decimals or thousands"),
        ("x;y;z\n0,5;1,5;2,5\n1.234;0,5;0,5\n", "line 3: '1.234' in column x is not a number"),
        ("x,y,z\n1,5,2,5,3,5\n", "line 1: the header names 3 columns, but the rows have 6"),
        ("1,50,2,50,3,50\n1,05,2,05,3,05\n", "line 1: commas seem to mark both"),
        ("lon,lat,height\n" + COMMAS, "line 1: latitude and longitude"),
        ("1.5 oops 2.5\n" + PLAIN, "line 1: 'oops' in column 2 is not a number"),
        (COMMAS + "#DIV/0!,1.5,2.5\n", "line 4: '#DIV/0!' in column 1 is not a number"),
        ("1.5 2.5\n" + PLAIN, "line 1: the row has 2 of 3 values"),
        (PLAIN * 100 + "\n1.5 2.5", "line 302: .*truncated"),
        ("x\ty\tz\nabout " + table("{x}\t{y}\t{z}"), "line 2: this may be a point with text"),
        ("about " + PLAIN, "line 1: this may be a point with text"),
        ("4\n" + PLAIN, "truncated: 4 points are declared"),
        ("x,y\n1,2\n", "no row holds the three numbers"),
    ],
)
def test_ambiguous_or_faulty_tables_name_the_line(save, content, cause):
    with pytest.raises(InputError, match=f"a.csv: .*{cause}"):
        read_cloud(save("a.csv", content))


@pytest.mark.parametrize("missing", ["nan,nan,nan", ",,", "NA,NA,NA", "-nan(ind),1.#QNAN,inf"])
@pytest.mark.parametrize("leading", [1, 500])
def test_missing_points_keep_their_rows(save, missing, leading):
    cloud = read_cloud(save("a.csv", "x,y,z\n" + f"{missing}\n" * leading + COMMAS + f"{missing}\n"))
    assert cloud.finite.tolist() == [False] * leading + [True] * 3 + [False]


def test_unnamed_colours_normals_and_labels(save):
    cloud = read_cloud(save("a.txt", table("{x} {y} {z} 200 10 {i} 0 0.6 0.8 {i}.000")))
    assert cloud.color.tolist() == [[200, 10, 0], [200, 10, 1], [200, 10, 2]]
    assert_array_equal(cloud.normal[0], np.float32([0, 0.6, 0.8]))
    assert cloud.labels(10).tolist() == cloud.labels("-1").tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="no field is named as a label"):
        cloud.labels()
    with pytest.raises(InputError, match="holds 0.6"):
        cloud.labels(8)


def test_a_fourth_column_beside_a_colour_is_told_apart_or_doubted(save):
    random = np.random.default_rng(0)
    coord, speckle, label = random.random((500, 3)), random.integers(256, size=(500, 4)), random.integers(5, size=500)
    photo = speckle[:, :1] * 3 // 4 + random.integers(40, size=(500, 3))
    plain = np.tile([200, 100, 50], (500, 1))

    def read(*columns):
        np.savetxt(path := save("a.txt", ""), np.column_stack([coord, *columns]), "%g")
        return read_cloud(path)

    for color in (photo, plain):
        assert_array_equal(read(speckle[:, 3], color).color, color)
        assert_array_equal(read(speckle[:, 3], color).field("intensity"), speckle[:, 3])
        assert_array_equal(read(color, label).color, color)
    assert_array_equal(read(speckle[:, :3], label).color, speckle[:, :3])
    assert_array_equal(read(speckle[:, 3], photo, label).color, photo)
    assert read(speckle).color is None and "columns 4 to 7 may be" in read(speckle).color_doubt


def test_named_labels(save):
    cloud = read_cloud(save("a.csv", "x;y;z;Class;scalar_Part\n0,5;1;2;St. Anne, east;3\n1;2;3;wall;\n"))
    assert cloud.labels().tolist() == ["St. Anne, east", "wall"]
    assert cloud.labels("part").tolist() == [3, -1]
    with pytest.raises(InputError, match="no field 'kind'. Its fields: x, y, z, Class, scalar_Part"):
        cloud.labels("kind")


def test_a_huge_table_is_refused_by_its_size(save, monkeypatch):
    monkeypatch.setattr(checks, "MAX_POINTS", 100)
    with pytest.raises(InputError, match="judging by its size"):
        read_cloud(save("a.xyz", PLAIN * 1000))
