use crate::{Files, THREE_HOSTS};
use scalebox_capacity::export;

fn exported(files: &Files) -> (String, String) {
    let (workload, mut hosts, mut requests) = (files.workload().unwrap(), Vec::new(), Vec::new());
    export::write_hosts(&workload.hosts, &mut hosts).unwrap();
    export::write_requests(&workload, &mut requests).unwrap();
    (String::from_utf8(hosts).unwrap(), String::from_utf8(requests).unwrap())
}

#[test]
fn a_file_from_a_spreadsheet_reads_like_a_clean_one() {
    let saved = "\u{feff}Requests, March\r\n\r\n Name ;CPU;Mem_GB;\r\nx; 0,5 ;1,125;\r\n;;;\r\n\"y\";2;;\r\n";
    assert_eq!(exported(&Files::new(THREE_HOSTS, saved)).1, "name,cpu,mem_gb\nx,0.5,1.125\ny,2,\n");
}

#[test]
fn an_export_reads_back_the_same_and_holds_no_formula() {
    let requests = "name,host,group,spread,max_per_host,avoid,priority,best_effort,arrive_s,run_s,cpu,require.zone,prefer.zone\n\
                    '=1+1,b,g,zone,2,g,-3,yes,1.5,20,0.25,z1|z2,z1\n";
    let files = Files::new(THREE_HOSTS, requests);
    assert_eq!(files.workload().unwrap().items[0].name, "=1+1");
    assert_eq!(exported(&files), (THREE_HOSTS.into(), requests.into()));
}

#[test]
fn bad_input_is_reported_with_its_row_and_column() {
    for (requests, message) in [
        ("name,cpu,host\nx,1,d\n", "row 2, column 3 (host): unknown host `d`"),
        ("name,cpu\r\nx,1\r\n\r\nx,2\r\n", "row 4, column 1 (name): the name `x` is repeated from row 2"),
        ("name,cpu\n\n\nx,-1\n", "row 4, column 2 (cpu): `-1` is negative"),
        ("name,cpu,fpga\nx,1,0\ny,1,2\n", "row 3, column 3 (fpga): no host has the resource `fpga`"),
        ("name,cpu\nx,\"1,024\"\n", "row 2, column 2 (cpu): `1,024` is ambiguous"),
        ("name,cpu\nx,1,5\n", "row 2, column 3: `5` stands in a column with no heading"),
        ("name,cpu,CPU\n", "row 1, column 3 (cpu): the column is there twice"),
        ("name,gpu\nx,1.5\n", "row 2, column 2 (gpu): `1.5` is not a whole number of devices"),
        ("name,cpu\nx,1\ny,2\nTotal,3\n", "row 4, column 1 (name): this row adds up the rows above it"),
        ("name,group,spread\nx,g,zone\ny,g,host\n", "row 3, column 3 (spread): an earlier row of group `g`"),
        ("name,group\nx,web\ny,Web\n", "row 3, column 2 (group): `Web` is spelled `web` above"),
        ("name,group\nx,web\ny,ｗｅｂ\n", "row 3, column 2 (group): `ｗｅｂ` is spelled `web` above"),
        ("cpu\n1\n", "has no header row with a `name` column"),
    ] {
        let error = Files::new(THREE_HOSTS, requests).workload().unwrap_err().to_string();
        assert!(error.contains("requests.csv") && error.contains(message), "{error}");
    }
}

#[test]
fn two_spellings_of_a_zone_are_not_two_zones() {
    let error = Files::new("name,label.zone\na,east\nb,East\n", "name\n").workload().unwrap_err().to_string();
    assert!(error.contains("row 3, column 2 (label.zone): `East` is spelled `east` above"), "{error}");
}

#[test]
fn columns_of_text_that_no_request_uses_are_passed_over() {
    let hosts = "name,Notes,cpu,rack,bought\na,new disk,4,7,2024-01-05\nb,\"loud fan,\nsee log\",4,7b,\n";
    let requests = "name,cpu,notes,owner\nx,1,new disk,ann\ny,2,\"1,5\",\nz,1,urgent,bob\n";
    assert_eq!(
        exported(&Files::new(hosts, requests)),
        ("name,cpu\na,4\nb,4\n".into(), "name,cpu\nx,1\ny,2\nz,1\n".into())
    );
}

#[test]
fn a_column_of_text_that_a_plan_would_depend_on_is_refused() {
    let zones = "name,cpu,zone\na,4,east\nb,4,west\n";
    for (hosts, requests, message) in [
        (zones, "name,require.zone\nx,east\n", "so name it `label.zone`"),
        (zones, "name,prefer.zone\nx,east\n", "so name it `label.zone`"),
        (zones, "name,zone\nx,east\n", "did you mean `require.zone`?"),
        ("name,labels.rack\na,1\n", "name,group,spread\nx,g,rack\n", "so name it `label.rack`"),
        (THREE_HOSTS, "name,zone\nx,z1\n", "did you mean `require.zone`?"),
        (THREE_HOSTS, "name,requires.zone\nx,z1\n", "did you mean `require.zone`?"),
        (THREE_HOSTS, "name,group,sprad\nx,g,zone\n", "did you mean `spread`?"),
        (THREE_HOSTS, "name,cpu\nx,two\n", "`two` is not a number"),
        ("name,cpu,notes\na,4,\"new\nb,4,old\n", "name\n", "is a closing quote missing?"),
        ("name,cpu,label.x\na,4,\"new\ndisk\"\n", "name\n", "is a closing quote missing?"),
        ("name,disk\na,8G\n", "name,disk\nx,2G\n", "`8G` is not a number"),
        ("name,disk\na,8\n", "name,disk\nx,lots\n", "`lots` is not a number"),
        ("name,disk\na,lots\n", "name,disk\nx,2\n", "`lots` is not a number"),
    ] {
        let error = Files::new(hosts, requests).workload().unwrap_err().to_string();
        assert!(error.contains(message), "{hosts}{requests}{error}");
    }
}
