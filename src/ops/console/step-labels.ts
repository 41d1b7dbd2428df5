import { withoutIds } from '../../engine/standing.js'
import type { KeyId } from '../../engine/storage/store.js'

const MOST_LABELS_FOR_A_ROUTE = 50

/** Step names as metric labels. A name may be generated, and each new label is a series that Prometheus must keep. */
export class StepLabels {
  private readonly byRoute = new Map<string, Set<string>>()

  labelOf(route: string, step: string, id: KeyId): string {
    return this.admit(route, withoutIds(step, id))
  }

  /** For a name whose ids are hidden already. */
  admit(route: string, label: string): string {
    const known = this.byRoute.get(route) ?? new Set()
    this.byRoute.set(route, known)
    if (known.size < MOST_LABELS_FOR_A_ROUTE) known.add(label)
    return known.has(label) ? label : '(other)'
  }
}
