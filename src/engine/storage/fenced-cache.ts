/** Keeps the reading of a note, whose changes raise the store's fence, for as long as the fence has not moved. */
export class FencedCache<Value> {
  private kept: { readonly fence: number; value: Value | Promise<Value> } | undefined
  private nextReading: Promise<Value> | undefined

  constructor(private readonly read: () => Promise<Value>) {}

  /** The note as of the store's answer that had this fence, or later. With no fence, it is read now. */
  at(fence: number | undefined): Value | Promise<Value> {
    if (fence === undefined) return this.readSoon()
    if (this.kept?.fence === fence) return this.kept.value
    const reading = this.readSoon()
    const kept: typeof this.kept = { fence, value: reading }
    this.kept = kept
    reading.then(
      (value) => (kept.value = value),
      () => this.kept === kept && this.forget(),
    )
    return reading
  }

  forget(): void {
    this.kept = undefined
  }

  /** The claims of one batch share a reading. One that is already under way could be older than they are. */
  private readSoon(): Promise<Value> {
    this.nextReading ??= Promise.resolve().then(() => {
      this.nextReading = undefined
      return this.read()
    })
    return this.nextReading
  }
}
