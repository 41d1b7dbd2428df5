/**
 * Reads the state row as version 0.2.0 wrote it, with its identity under `id`. That version takes any row without that
 * member for damaged, and then serves, purges, copies and accepts nothing. So to write the state in today's form is to
 * shut it out for good, which no stop could do: it has a way to end each of them.
 */
type OldState = {
  readonly id?: unknown
  readonly stopped?: { readonly detail: string; readonly before?: { readonly detail: string } }
}

/** The row's JSON in today's form, or as it is if it has that form already. */
export function upgradeState(stored: OldState): Readonly<Record<string, unknown>> {
  const { id, stopped, ...same } = stored
  if (id === undefined) return stored
  return { ...same, identity: id, isUpgrading: true, stopped: stopped && upgradeStop(stopped) }
}

/**
 * Version 0.2.0 could move a stopped store, and passed that stop on as the copy ended. To finish such a copy today
 * would drop the stop, so it gets an id that no other store has, and a person must accept the loss.
 */
function upgradeStop({ before, ...stop }: NonNullable<OldState['stopped']>): object {
  return before ? { ...stop, detail: `${stop.detail}, and before that ${before.detail}`, copyId: 'none' } : stop
}
