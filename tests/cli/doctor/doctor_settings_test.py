"""`rankwire doctor` on variables, the secret and real certificates."""

import shutil

import pytest
from support.certificates import openssl
from support.doctor import SECRET, WORKER, address_of, dated, issue, sign_again


def test_a_fresh_host_is_healthy_and_stays_untouched(doctor, tmp_path):
    report = doctor(XDG_CONFIG_HOME=tmp_path)
    report.expect("ok", "settings", "rank 0 of 1")
    report.expect("note", "credentials", f"no secret in {tmp_path}/rankwire/secret yet")
    report.expect("ok", "address", "127.0.0.1, because the job's address is loopback")
    report.expect("note", "coordinator", "as rank 0, this worker would host it")
    assert (report.problems, list(tmp_path.iterdir())) == (0, [])


def test_the_place_and_the_address_come_from_another_launcher(doctor, port):
    torch = {"RANK": 3, "WORLD_SIZE": 8, "LOCAL_RANK": 1, "MASTER_ADDR": "127.0.0.1"}
    report = doctor(RANKWIRE_MASTER="", MASTER_PORT=port.getsockname()[1] - 1000, **torch)
    report.expect("ok", "settings", "rank 3 of 8, local rank 1")
    report.expect("problem", "coordinator", f"{address_of(port)} was refused: start the job")


def test_every_bad_variable_is_a_finding_and_the_other_checks_run(doctor):
    bad = {"LOG": "loud", "JOB": "a b", "TRANSPORT": "\x1b[2J", "SECRET": "hunter2", "RANK": "x"}
    report = doctor(**{f"RANKWIRE_{name}": value for name, value in bad.items()})
    for name in bad:
        report.expect("problem", "settings", f"RANKWIRE_{name}")
    report.expect("note", "credentials", "not checked").expect("ok", "nccl", "")
    assert "\x1b" not in report.text
    assert "hunter2" not in report.text


def test_a_bad_coordinator_variable_is_not_replaced_by_the_default(doctor):
    report = doctor(RANKWIRE_MASTER="no port")
    report.expect("problem", "settings", "RANKWIRE_MASTER").expect(
        "note", "coordinator", "not chec"
    )


def test_an_interface_that_does_not_exist(doctor):
    doctor(RANKWIRE_IFNAME="nosuch0").expect("problem", "address", "does not exist; `ip address`")


def test_a_secret_is_named_but_not_shown(doctor):
    report = doctor("--job", "train", RANKWIRE_SECRET=SECRET)
    report.expect("ok", "credentials", 'job "train".* secret in RANKWIRE_SECRET')
    assert SECRET not in report.text


def test_a_secret_that_others_can_read(doctor, tmp_path):
    file = tmp_path / "rankwire/secret"
    file.parent.mkdir()
    file.write_text(SECRET)
    file.chmod(0o644)
    doctor(XDG_CONFIG_HOME=tmp_path).expect("problem", "credentials", "chmod 600")


def test_a_near_expiry_is_a_warning(doctor, authorities, tmp_path):
    report = doctor("--certs", issue(authorities[0], tmp_path, *WORKER, "--days", 3))
    assert report.expect("warning", "credentials", "in [23] days: renew it").problems == 0


def test_an_authority_that_ends_first_is_the_one_to_renew(doctor, authorities, certs):
    ours = authorities[0]
    own_key = ("-key", ours / "ca.key")
    openssl("x509", "-in", ours / "ca.crt", *own_key, "-days", 5, "-out", certs / "ca.crt")
    doctor("--certs", certs).expect("warning", "credentials", "authority expires.*make a new one")


@pytest.mark.parametrize(
    ("flags", "finding"),
    [
        (dated(2020, 2021), "expired on 2021-01-01.*rankwire certs issue"),
        (dated(2120, 2121), "is not valid until 2120-01-01.*clock"),
        (("-clrext",), "identity.*rankwire certs issue"),
    ],
)
def test_a_bad_certificate(doctor, authorities, certs, flags, finding):
    sign_again(certs, authorities[0], *flags)
    doctor("--certs", certs).expect("problem", "credentials", finding)


@pytest.mark.parametrize(
    ("file", "finding"),
    [("ca.crt", "not signed by the authority.*must hold"), ("tls.key", "does not match.*new set")],
)
def test_a_file_from_another_set(doctor, authorities, certs, tmp_path, file, finding):
    shutil.copy(issue(authorities[1], tmp_path / "other") / file, certs)
    doctor("--certs", certs).expect("problem", "credentials", finding)
