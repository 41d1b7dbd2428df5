/** What PostgreSQL says of where the store's table came from. */
import { type Connections, codeOf } from './connections.js'

/** What each of these functions shows, as text. */
const SERVER_FACTS = {
  // A cluster gets its identifier from initdb, and its standbys share it.
  cluster: { from: 'pg_control_system', value: '(pg_control_system()).system_identifier::text' },
  // A WAL file's name starts with the timeline of this moment. The control file lags until the next checkpoint.
  timeline: { from: 'pg_walfile_name', value: "left(pg_walfile_name('0/1'), 8)" },
} as const

/** How a host such as Aurora refuses a function that anyone may call: not supported, or not with these settings. */
const UNSUPPORTED = new Set(['0A000', '55000'])

/**
 * The ids of the table and of its database outlast VACUUM FULL, unlike their files' numbers. A function counts only
 * if every role may call it, or an operator's role and the service's would each see an origin of their own.
 */
const TABLE_FACTS = `select $1::regclass::oid::text as table,
  (select oid::text from pg_database where datname = current_database()) as database,
  (select json_agg(proname) from pg_proc
   where proname = any ($2) and pronamespace = 'pg_catalog'::regnamespace
     and has_function_privilege('public', oid, 'execute')) as callable`

/** Makes a driver's `origin`. A fact that the host withholds is left out. Any other failure rejects. */
export function originReader(connections: Pick<Connections, 'query'>, table: string): () => Promise<string> {
  const functions = Object.values(SERVER_FACTS).map(({ from }) => from)
  /** Asking again would cost a connection, and a line in the server's log. */
  const unsupported = new Set<string>()

  async function serverFact(value: string): Promise<string | undefined> {
    if (unsupported.has(value)) return undefined
    try {
      // A standby's refusal has one of those codes too, and must not be taken for the host's.
      const text = `select case when not pg_is_in_recovery() then ${value} end as fact`
      const fact = (await connections.query<{ fact: string | null }>({ text })).rows[0]?.fact
      if (!fact) throw new Error('PostgreSQL has become a replica: connect to the primary')
      return fact
    } catch (error) {
      if (!UNSUPPORTED.has(codeOf(error))) throw error
      unsupported.add(value)
      return undefined
    }
  }

  return async () => {
    const [found = {}] = (await connections.query({ text: TABLE_FACTS, values: [table, functions] })).rows
    const callable: string[] = JSON.parse(found.callable) ?? []
    const facts: string[] = []
    for (const [name, { from, value }] of Object.entries(SERVER_FACTS)) {
      const fact = callable.includes(from) && (await serverFact(value))
      if (fact) facts.push(`${name} ${fact}`)
    }
    return [...facts, `database ${found.database}`, `table ${found.table}`].join(', ')
  }
}

/** A promoted standby has a new timeline, and nothing else of its own. */
export function isFailover(from: string, to: string): boolean {
  const timeline = /timeline \w+/
  return from.replace(timeline, '') === to.replace(timeline, '')
}
