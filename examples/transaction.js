// One commit for a write and its key. DATABASE_URL names a store that `unavez store init` has made.
import pg from 'pg'
import { createOnce } from 'unavez'
import { openPostgres } from 'unavez/postgres'

const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL })
await pool.query('create table if not exists credits (amount int)')
const store = await openPostgres(pool)
const once = createOnce({ store, tenant: 'queue', transaction: true })

const credit = async ({ transaction }) => void (await transaction.query('insert into credits values ($1)', [100]))
await Promise.all([once('message-1', {}, credit), once('message-1', {}, credit)])
console.log((await pool.query('select * from credits')).rowCount) // 1
await once.close()
await Promise.all([store.close(), pool.end()])
