/** A key exists but cannot be understood. It is never taken for an absent one. */
export class UnreadableRecordError extends Error {
  override readonly name = 'UnreadableRecordError'
}

/** A mistake in the set-up, which no retry can mend. */
export class NoTransactionsError extends TypeError {
  constructor() {
    super('transaction: true needs a PostgreSQL or MySQL store. Under unavez/testing, give the option begin instead')
  }
}
