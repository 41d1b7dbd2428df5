/** The keys that are ticked. It outlasts a look at one of them. */
import type { KeyJson } from '../../present.js'
import { nameOf } from '../kit/api.js'

export class Selection {
  /** All that match the filter are meant, shown or not. */
  isAllMatching = false
  onChange: () => void = () => {}
  /** Each key as it was when it was ticked, so that a verdict is refused if it has had another attempt since. */
  private ticked = new Map<string, KeyJson>()

  get keys(): KeyJson[] {
    return [...this.ticked.values()]
  }

  has(key: KeyJson): boolean {
    return this.ticked.has(nameOf(key))
  }

  set(keys: readonly KeyJson[], isTicked: boolean): void {
    for (const key of keys) {
      if (isTicked) this.ticked.set(nameOf(key), key)
      else this.ticked.delete(nameOf(key))
    }
    this.isAllMatching = false
    this.onChange()
  }

  takeAllMatching(): void {
    this.isAllMatching = true
    this.onChange()
  }

  clear(): void {
    this.set(this.keys, false)
  }

  /** A key that has left the list is no longer selected. */
  keepAmong(shown: readonly KeyJson[]): void {
    const kept = shown.filter((key) => this.isAllMatching || this.has(key))
    this.ticked = new Map(kept.map((key) => [nameOf(key), this.ticked.get(nameOf(key)) ?? key]))
    if (kept.length === 0) this.isAllMatching = false
    this.onChange()
  }
}
