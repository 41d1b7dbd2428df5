/** `unavez/orm`: the user's own ORM as a store's transactions. No ORM is imported: each is known by its shape. */
export { withDrizzle } from './drizzle.js'
export type { IsolationLevel, OrmOptions, SizedOrmOptions } from './join.js'
export { withKysely } from './kysely.js'
export { withPostgresJs } from './postgres-js.js'
export { withPrisma } from './prisma.js'
