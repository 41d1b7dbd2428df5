/** A list of texts in one buffer. A million strings on the heap would take several times the room. */
export class Texts {
  private bytes = Buffer.allocUnsafe(0)
  private readonly ends: number[] = []

  /** Gives its place in the list. */
  add(text: string): number {
    const start = this.ends.at(-1) ?? 0
    const most = start + 3 * text.length
    if (most > this.bytes.length) {
      const larger = Buffer.allocUnsafeSlow(2 * most)
      this.bytes.copy(larger, 0, 0, start)
      this.bytes = larger
    }
    return this.ends.push(start + this.bytes.write(text, start)) - 1
  }

  at(place: number): string {
    return this.bytes.toString('utf8', this.ends[place - 1] ?? 0, this.ends[place])
  }
}
