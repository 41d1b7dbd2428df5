/** A map for names that anybody can make up. Once it is full, it forgets the entry that was set longest ago. */
export class BoundedMap<Key, Value> extends Map<Key, Value> {
  constructor(
    private readonly most: number,
    /** Called once an entry has been deleted to make room. */
    private readonly onForget?: (value: Value) => void,
  ) {
    super()
  }

  override set(key: Key, value: Value): this {
    this.delete(key)
    super.set(key, value)
    if (this.size > this.most) {
      const [oldest, forgotten] = this.entries().next().value as [Key, Value]
      this.delete(oldest)
      this.onForget?.(forgotten)
    }
    return this
  }
}
