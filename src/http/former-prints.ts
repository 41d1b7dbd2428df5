import type { HeaderOf } from '../engine/claiming/tenant-names.js'
import { hasSameFields, ignoredUnder } from '../fingerprint/ignored.js'
import { atOnce, type Paced } from '../fingerprint/paced.js'
import { fingerprinter, type HashedRequest, headersText } from '../fingerprint/request.js'
import type { Rules } from '../model/record.js'
import type { Received } from './parse/body.js'

/** The fingerprints that a request would have had under a stored record's rules. */
export class FormerPrints {
  private known: Map<string, string[]> | undefined

  constructor(
    private readonly request: Omit<HashedRequest, 'body'>,
    private readonly received: Received,
    private readonly today: Rules,
    private readonly header: HeaderOf,
    private readonly maxDepth: number,
  ) {}

  under(rules: Rules | undefined): string[] {
    return atOnce(this.find(rules))
  }

  /** The answer is kept, so that a large body can be compared in turns before `under` is asked. */
  *find(rules: Rules | undefined): Paced<string[]> {
    const headers = headersText(rules, this.header)
    if (hasSameFields(rules, this.today.ignore) && headers === this.request.headers) return []
    const name = JSON.stringify([rules?.ignore, headers])
    this.known ??= new Map()
    const prints = this.known.get(name) ?? (yield* this.compute(rules, headers))
    this.known.set(name, prints)
    return prints
  }

  private *compute(rules: Rules | undefined, headers: string): Paced<string[]> {
    const { request, received, maxDepth } = this
    // Version 0.1.0, whose records have no rules, hashed a compressed body as it came.
    const body = rules ? received.body : received.sent
    const prints: string[] = []
    try {
      for (const ignored of ignoredUnder(rules, this.today.ignore)) {
        prints.push((yield* fingerprinter({ ...request, body, headers }, { maxDepth, ignored }))(request.url))
      }
      return prints
    } catch {
      // A field that is ignored today may hold what cannot be compared, and then the stored request had no such field.
      return []
    }
  }
}
