# Calls variants from paired reads, with bwa, samtools and bcftools.
#
# Run it in a directory that has ref.fa and samples.csv, whose columns are sample, lane, r1 and r2:
#
#   scalebox run --wait path/to/examples/variants
#
# Run it again after any change, and only what depends on that change is done again.
name: variants
modules:
  index:
    for_each: once
    inputs: [ref.fa]
    outputs: [ref.fa.bwt, ref.fa.amb, ref.fa.ann, ref.fa.pac, ref.fa.sa, ref.fa.fai]
    run: bwa index ref.fa && samtools faidx ref.fa
  align:
    for_each: {table: samples.csv}
    after: index
    inputs: [ref.fa.bwt, "{r1}", "{r2}"]
    outputs: ["lane/{sample}.{lane}.bam"]
    run: bwa mem -R "@RG\tID:$sample.$lane\tSM:$sample" ref.fa "$r1" "$r2" | samtools sort -T "$WORK_DIR/part" -o "$output"
  merge:
    gather: {from: align, by: [sample]}
    outputs: ["bam/{sample}.bam"]
    run: samtools merge "$output" "${align[@]}"
  call:
    for_each: {chrom: [chr1, chr2, chr3]}
    gather: {from: merge}
    outputs: ["vcf/{chrom}.vcf.gz"]
    run: bcftools mpileup --no-version -f ref.fa -t "$chrom" "${merge[@]}" | bcftools call --no-version -mv -Oz -o "$output"
  report:
    gather: {from: call}
    outputs: [variants.vcf, report.txt]
    run: |
      bcftools concat --no-version "${call[@]}" > "${outputs[0]}"
      bcftools stats "${outputs[0]}" > "${outputs[1]}"
