import type { TransactionOperation } from '../engine/work/operation.js'

/** A request that is let through. Its handler runs as for a safe method, and nothing watches its response. */
export class Pass<Client = unknown> {
  /** `operation` is for a handler that asks for one. Nothing records it. */
  constructor(readonly operation: TransactionOperation<Client>) {}
}
